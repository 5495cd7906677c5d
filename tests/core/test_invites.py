"""An invite as it reaches a device: through a pipe, or in whatever a mail program saves."""

import html
import io
import mailbox
import subprocess
import textwrap
from email.message import EmailMessage
from pathlib import Path

import pytest

from ska.device import invites
from ska.errors import InputError, Refused
from tests.harness import Deployment, agree
from tests.harness.commands import SKA, refused, ska, ska_json


@pytest.fixture(scope="module")
def texts(tmp_path_factory):
    with Deployment(tmp_path_factory.mktemp("invites")) as site:
        return [site.invite(name).read_text() for name in ("alice", "bob")]


def read(saved):
    return invites.read(io.BytesIO(saved.encode() if isinstance(saved, str) else bytes(saved)))


def mail(body="See the attachment.\n", subtype="plain", cte=None, charset="utf-8"):
    message = EmailMessage()
    message["From"], message["Subject"] = "Jo Dahl <jo@example.org>", "Your invite"
    message.set_content(body, subtype, cte=cte, charset=charset)
    return message


def attaching(message, *contents, **options):
    for content in contents:
        message.add_attachment(content, **options)
    return message


def with_file(message, *texts):
    kind = {"maintype": "application", "subtype": "octet-stream", "filename": "a.invite"}
    return attaching(message, *(text.encode() for text in texts), **kind)


def page(text, line="{}<br>"):
    lines = (html.escape(each).replace("+", "&#43;") for each in text.splitlines())
    body = "".join(line.format(each.replace(" ", "&nbsp;")) for each in lines)
    return f"<html><head><style>p > b {{margin: 0}}</style></head><body>{body}</body></html>"


def alternative(text):
    message = mail(text, cte="quoted-printable")
    message.add_alternative(page(text), "html", cte="base64")
    return message


def mbox(*messages):
    return b"".join(
        mailbox.mboxMessage(each).as_bytes(unixfrom=False).join(_FROM) for each in messages
    )


def quoted(text, mark="JD> "):
    return f"On Monday, Jo Dahl <jo@example.org> wrote:\n{textwrap.indent(text, mark)}\nThanks\n"


_FROM = b"From jo@example.org Mon Jan  4 05:00:00 2027\n", b"\n"
WORD = '<p class=MsoNormal><span lang=EN-GB\nstyle="font-size:11pt">{}<o:p></o:p></span></p>\n'
SAVED = {
    "bare": str,
    "initials": quoted,
    "initials, twice": lambda text: quoted(quoted(text), " AB> "),
    "initials with dots": lambda text: quoted(text, "J.D.> "),
    "initials with an accent": lambda text: quoted(text, "JÖ> "),
    "a whole name": lambda text: quoted(text, "Jo Dahl> "),
    "initials in UTF-16": lambda text: quoted(text).encode("utf-16"),
    "initials and CR": lambda text: quoted(text).replace("\n", "\r"),
    "on one line": lambda text: f"Invite: {' '.join(text.split())} <jo@example.org>",
    "rewrapped quoting": lambda text: textwrap.fill(quoted(text, "> "), 150),
    "the markers in prose": lambda text: f"Copy from BEGIN SKA INVITE to END SKA INVITE.\n{text}",
    "above its snipped quote": lambda text: text + quoted(text[:300], "> "),
    "HTML": page,
    "HTML in divs": lambda text: page(text, '<div dir="ltr">{}</div>'),
    "HTML from Word": lambda text: page(text, WORD).encode("utf-16"),
    "HTML with word breaks": lambda text: page(text).replace("A", "A<wbr>"),
    "HTML with initials": lambda text: page(quoted(text)),
    "HTML with initials in a table": lambda text: page(quoted(text), "<TR><TD>{}</TD></TR>"),
    "HTML, preformatted": lambda text: f"<pre>{html.escape(quoted(text))}</pre>",
    "base64": lambda text: mail(text, cte="base64"),
    "base64 of UTF-16": lambda text: mail(quoted(text), cte="base64", charset="utf-16"),
    "base64 with CRLF": lambda text: bytes(mail(text, cte="base64")).replace(b"\n", b"\r\n"),
    "base64 from Notepad": lambda text: str(mail(text, cte="base64")).encode("utf-8-sig"),
    "base64 after a blank line": lambda text: b"\n" + bytes(mail(text, cte="base64")),
    "emlx": lambda text: b"6000  \n%b<plist></plist>" % bytes(with_file(mail(), text)),
    "quoted-printable": lambda text: mail(quoted(text, "\u00a0> "), cte="quoted-printable"),
    "quoted-printable HTML": lambda text: mail(page(text, WORD), "html", "quoted-printable"),
    "text and HTML": alternative,
    "attached": lambda text: with_file(mail(), text),
    "inline and attached": lambda text: with_file(mail(text), text),
    "forwarded": lambda text: attaching(mail(), with_file(mail(), text)),
    "mbox": lambda text: mbox(mail(text, cte="base64")),
    "later in an mbox": lambda text: mbox(alternative("Hello"), with_file(mail(), text), mail()),
}
TWO = {
    "pasted": lambda one, other: one + other,
    "one cut short": lambda one, other: one + other[:400],
    "quoted": lambda one, other: one + quoted(other),
    "HTML": lambda one, other: page(one + other),
    "attached": lambda one, other: with_file(mail(), one, other),
    "inline and attached": lambda one, other: with_file(mail(one), other),
    "mbox": lambda one, other: mbox(mail(one, cte="base64"), mail(other, cte="base64")),
    "mbox, one in base64": lambda one, other: mbox(mail(one), mail(other, cte="base64")),
}


@pytest.mark.parametrize("form", SAVED)
def test_an_invite_is_read_as_mail_programs_save_it(texts, form):
    assert read(SAVED[form](texts[0])).encode().decode() == texts[0]


@pytest.mark.parametrize("form", SAVED)
def test_an_invite_that_lost_a_line_is_called_damaged(texts, form):
    lines = texts[0].splitlines(keepends=True)
    with pytest.raises(InputError, match="damaged or cut short"):
        read(SAVED[form]("".join(lines[:9] + lines[10:])))


@pytest.mark.parametrize("form", TWO)
def test_a_file_with_two_invites_enrols_neither(texts, form):
    with pytest.raises(InputError, match="more than one"):
        read(TWO[form](*texts))


def test_a_message_without_a_readable_invite_names_the_cause(texts):
    nested = b"".join(b"Content-Type: message/rfc822\n\n" for _ in range(2000))
    for saved, cause in [
        (mail(), "no BEGIN"),
        (nested, "no BEGIN"),
        (b"&#" + b"9" * 5000, "no BEGIN"),
        (b"<a " * 300_000, "no BEGIN"),
        (bytes(with_file(mail(), texts[0])) + b" " * 2**23, "over 8 MiB"),
    ]:
        with pytest.raises(InputError, match=cause):
            read(saved)


def test_a_dash_is_a_stream_and_never_a_file(live, tmp_path):
    live.server.invite("decoy", tmp_path / "-")
    decoy, home = (tmp_path / "-").read_bytes(), ("--home", tmp_path / "home")
    assert "no BEGIN" in refused("enroll", "-", *home, cwd=tmp_path, input="")
    assert "input is closed" in refused("enroll", "-", *home, prefix=("sh", "-c", '"$@" <&-', ""))
    assert ska("status", "--home", "-", cwd=tmp_path).returncode == 2
    invite = [*SKA, "invite", "piped", "--dir", live.path, "-o", "-"]
    with subprocess.Popen(invite, stdout=subprocess.PIPE, cwd=tmp_path) as pipe:
        assert ska_json("enroll", "-", *home, stdin=pipe.stdout, cwd=tmp_path)["name"] == "piped"
    assert (tmp_path / "-").read_bytes() == decoy
    assert ska_json("enroll", "./-", "--home", "other", cwd=tmp_path)["name"] == "decoy"


def test_enrolling_erases_the_keys_of_an_invite_and_of_nothing_else(deploy):
    site = deploy(nodes=1).start()
    file, home, link = site.invite("ops", role="admin"), site.file(), site.file()
    link.symlink_to(file)
    whole = file.read_bytes()
    refused("enroll", link, "--home", home, "--url", "https://127.0.0.1:1")
    assert file.read_bytes() == whole
    assert ska_json("enroll", link, "--home", home)["changed"]
    before, after = read(whole).vouching, invites.read(file).vouching
    assert (after.voucher != before.voucher, len(after.signing)) == (True, 0)
    assert file.stat().st_mode & 0o077 == 0
    assert not ska_json("enroll", file, "--home", home)["changed"]
    assert "already used" in refused("enroll", file, "--home", site.file())
    ska_json("invite", "bob", "--as", home, "-o", bobs := site.file())

    token = Path(site.server.token("gw", site.file(), uses=2).file)
    bobs.write_bytes(bytes(mail(bobs.read_text())))
    for kept, advised in ((token, False), (bobs, True)):
        whole = kept.read_bytes()
        done = ska("enroll", kept, "--home", site.file(), *["--name", "gw1"] * (kept == token))
        assert (done.returncode, "Delete" in done.stdout) == (0, advised)
        assert kept.read_bytes() == whole


def test_an_erased_invite_enrols_nobody_even_if_the_store_has_forgotten_its_use(deploy):
    site = deploy()
    file = site.invite("alice")
    whole = file.read_bytes()
    invites.erase_keys(file, read(whole))
    with pytest.raises(Refused, match="already used"):
        site.use(file)
    file.write_bytes(whole)
    agree(site.use(file), site.enrol())


def test_an_invite_that_has_taken_a_used_ones_place_is_left_alone(texts, tmp_path):
    (file := tmp_path / "invite").write_text(texts[1])
    invites.erase_keys(file, read(texts[0]))
    assert file.read_text() == texts[1]
