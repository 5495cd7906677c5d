"""Every target: a function that takes a `Lab`, and returns its cases by name."""

import pkgutil

TARGETS = {
    "structures": "protocol:structures",
    "envelopes": "protocol:envelopes",
    "enrolments": "protocol:enrolments",
    "grants": "protocol:grants",
    "calls": "calls:requests",
    "replies": "calls:replies",
    "cards": "calls:cards",
    "admin-calls": "calls:admin_requests",
    "admin-replies": "calls:admin_replies",
    "rejoins": "calls:rejoins",
    "offers": "protocol:offers",
    "invites": "protocol:invites",
    "typed": "protocol:typed",
    "server-config": "stored:server_config",
    "forwarding": "protocol:forwarded_addresses",
    "kms-file": "stored:kms_file",
    "kmip": "stored:kmip_answers",
    "transit": "stored:transit_answers",
    "vault": "stored:vault_file",
    "authority": "stored:authority",
    "backups": "stored:backups",
    "homes": "stored:homes",
    "slots": "slotted:files",
    "agent-config": "agent:settings",
    "agent-files": "agent:files",
    "agent-requests": "agent:requests",
    "rotation": "agent:datagrams",
    "wg": "agent:interfaces",
    "entropy-lines": "kit:lines",
    "entropy-containers": "kit:containers",
    "bench-results": "kit:results",
    "options": "kit:options",
}


def load(name):
    """Import late, so that the fuzzer instruments the project first."""
    return pkgutil.resolve_name(f"tests.fuzz.{TARGETS[name]}")
