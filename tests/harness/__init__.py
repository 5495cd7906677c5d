"""The one way in which tests set up a key server and its devices."""

from tests.harness.clock import Clock
from tests.harness.deployment import Deployment, agree, configure

__all__ = ["Clock", "Deployment", "agree", "configure"]
