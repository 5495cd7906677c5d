from ska.common import clock


class Clock(clock.Clock):
    """The real clock, or that of `parent`, plus what a test has added."""

    def __init__(self, parent=clock.SYSTEM):
        self._parent = parent
        self.passed = 0
        self._boots, self._booted = 0, 0
        self.skew = 0
        """How wrong the wall clock is."""

    def advance(self, seconds):
        """Let time pass, for this clock and those that follow it."""
        self.passed += seconds

    def reboot(self):
        self._boots += 1
        self._booted += self.boot()[1]

    def boot(self):
        boot, up = self._parent.boot()
        return f"{boot}/{self._boots}", up + self.passed - self._booted

    def now(self):
        return self._parent.now() + self.passed + self.skew

    def monotonic(self):
        return self._parent.monotonic() + self.passed
