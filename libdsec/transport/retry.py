"""When a request is sent again, and what the user is told when it no longer is."""

import os
import ssl
import time

from dsec.errors import DSecError, PermissionDenied, Unavailable
from libdsec.transport.endpoint import Endpoint
from libdsec.transport.wire import SILENCE_TIMEOUT_S, HttpRequest

# Several times what a controller with a full queue needs to start again.
DEFAULT_RETRY_S = 30.0
# A wait may be hours old, so it outlasts an upgrade or a reboot too.
WAIT_RETRY_S = 600.0
# A daemon that has never answered may be restarting, but is more likely not there at all.
_FIRST_CONTACT_S = 2.0
_MIN_PAUSE_S = 0.02
_MAX_PAUSE_S = 0.5


class Retry:
    """The failures of one call. Each method returns the pause before the next try, or raises."""

    def __init__(
        self, endpoint: Endpoint, request: HttpRequest, retry_s: float, *, has_answered: bool
    ) -> None:
        self._endpoint = endpoint
        self._mutates = request.method == "POST"
        self._retry_s = retry_s
        # Whoever names a standby expects to wait while it takes over.
        self._was_there = has_answered or bool(endpoint.choices)
        # The failures since the latest refusal, which says more than a standby's closed port.
        self._refusal, self._since_refusal = "", 0
        self._has_answered = has_answered
        self._maybe_delivered = False
        self._failures = 0
        self._failing_since: float | None = None

    def after_no_connection(self, error: OSError) -> float:
        if isinstance(error, ssl.SSLCertVerificationError):
            return self.after_no_trust(error)
        if isinstance(error, PermissionError):
            raise PermissionDenied(f"you may not connect to {self._endpoint.url}")
        if self._was_there:
            patience_s = self._retry_s
        elif isinstance(error, ConnectionRefusedError | BlockingIOError):
            patience_s = min(self._retry_s, _FIRST_CONTACT_S)
        else:
            patience_s = 0
        return self._pause(
            patience_s,
            f"no cluster answers at {self._endpoint.url} ({cause_of(error)});"
            " start one with `dsec up`, or set DSEC_HOME or DSEC_URL",
        )

    def after_no_trust(self, error: Exception) -> float:
        cause = getattr(error, "verify_message", "")
        if not cause:
            problem = cause_of(error)
        elif "mismatch" in cause:
            problem = (
                f"its certificate is not for {self._endpoint.host}; add that to `urls` under"
                " [controller], or to the --ingress hosts of an ingress"
            )
        else:
            problem = f"{cause}; set DSEC_CA to a copy of ca.pem from the cluster's folder"
        patience_s = self._retry_s if self._has_answered else 0
        return self._pause(patience_s, f"{self._endpoint.url} is not trusted: {problem}")

    def after_drop(self, error: Exception) -> float:
        first = not self._maybe_delivered
        self._was_there = self._maybe_delivered = True
        if isinstance(error, TimeoutError):
            if self._failing_since is None:
                self._failing_since = time.monotonic() - SILENCE_TIMEOUT_S
        elif first:
            return 0  # Most likely a kept connection that the daemon had closed.
        return self._pause(
            self._retry_s, f"{self._endpoint.url} stopped answering ({cause_of(error)})"
        )

    def after_refusal(self, error: DSecError) -> float:
        if not isinstance(error, Unavailable):
            raise error
        self._was_there, self._refusal, self._since_refusal = True, str(error), -1
        return self._pause(self._retry_s, str(error))

    def _pause(self, patience_s: float, message: str) -> float:
        now = time.monotonic()
        if self._failing_since is None:
            self._failing_since = now
        failing_s = now - self._failing_since
        self._since_refusal += 1
        self._failures += 1
        # Each address gets a try, however little patience there is.
        if failing_s >= patience_s and self._failures >= len(self._endpoint.choices):
            if self._refusal and self._since_refusal < len(self._endpoint.choices):
                message = self._refusal
            if self._mutates and self._maybe_delivered:
                message += "\nthe request may have been carried out; check before you repeat it"
            raise Unavailable(message) from None
        return min(max(failing_s / 4, _MIN_PAUSE_S), _MAX_PAUSE_S)


def cause_of(error: Exception) -> str:
    if isinstance(error, TimeoutError):
        return "timed out"
    if isinstance(error, ConnectionError | FileNotFoundError) and error.errno:
        return os.strerror(error.errno)
    return getattr(error, "strerror", None) or str(error) or type(error).__name__
