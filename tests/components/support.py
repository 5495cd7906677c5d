from ska.protocol.invite import Invite


def home_of(invite):
    """The same for each attempt, as an enrolment is taken up where it failed."""
    return invite.with_suffix(".home")


def name_in(invite):
    return Invite.decode(invite.read_bytes()).terms.name
