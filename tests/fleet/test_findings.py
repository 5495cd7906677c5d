"""Faults that the simulation found, each as the few steps to which it shrank them."""

import pytest

from tests.simulation.run import run

FINDINGS = {
    "a watch is not quiet while a call that was cut short holds a revocation": (
        "agent a; agree a b; revoke b; mishap old-answer 0 0; wait 6m; agents; agree a b"
    ),
    "an issuer that holds a lost prekey is told the remedy": (
        "copy a; snapshot; rekey a; agree b a; put-back a 0; roll-back 0; sync a; sync b; agree b a"
    ),
    "a repin drops a lost prekey that a wrong clock numbered": (
        "copy a; snapshot; skew server 3650d; rekey a; agree b a; skew server 0s; "
        "put-back a 0; roll-back 0"
    ),
    "revoking an invite whose enrolment was lost reaches the device's peers": (
        "invite d; snapshot; enrol d; agree a d; roll-back 0; sync d; revoke d; sync a; agree a d"
    ),
    "two agents do not wake each other for ever during a halt": (
        "agent a; agent b; agree a b; snapshot; revoke a; sync b; roll-back 0; wait 4m"
    ),
    "an offer replayed to a store that went back gives the same link": (
        "sync c; agree a b; copy c; snapshot; agree a c; rekey b; agree b a; put-back c 1; "
        "roll-back 0; replay 9"
    ),
    "a prekey's number does not come twice after a clock that was ahead": (
        "agent a; skew server 31d; wait 6m; skew server 0s; copy a; snapshot; rekey a; "
        "agree b a; put-back a 1; roll-back 0"
    ),
    "a change of other groups' rules does not bring back a link that a denial ended": (
        "agent a; skew server 2h; agree b a; skew server 0s; sync b; wait 25h; rule deny default; "
        "agents; rule deny other; rule allow default; agents; rule allow other; agree b a"
    ),
    "a revoked device can be the only witness to its lost revocation": (
        "snapshot; issue b a; issue b c; revoke a; agree b a; roll-back 1"
    ),
}


@pytest.mark.parametrize("finding", FINDINGS)
def test_no_property_fails(finding):
    run(FINDINGS[finding])
