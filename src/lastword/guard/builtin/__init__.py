"""The built-in `pii` and `secrets` detectors.

They expect text that is already decoded and normalised: no escapes, and only ASCII spaces, dashes
and digits. Libraries of reference data are imported when a candidate first needs them.
"""

from lastword.guard.builtin.pii import pii_rules
from lastword.guard.builtin.scanner import RuleScanner
from lastword.guard.builtin.secrets import SECRET_RULES

__all__ = ["SECRET_RULES", "RuleScanner", "pii_rules"]
