"""The values of `format` that a grammar can enforce, as patterns written from their RFCs."""

_MONTH_AND_DAY = r"(0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31"
_FOURTH = r"(0[48]|[2468][048]|[13579][26])"
_DATE = rf"(\d{{4}}-({_MONTH_AND_DAY})|(\d\d{_FOURTH}|({_FOURTH}|00)00)-02-29)"
_CLOCK = r"([01]\d|2[0-3]):[0-5]\d"
_TIME = rf"({_CLOCK}:[0-5]\d(\.\d+)?([zZ]|[+-]{_CLOCK})|23:59:60(\.\d+)?[zZ])"
_HOURS = r"T(\d+H(\d+M(\d+S)?)?|\d+M(\d+S)?|\d+S)"
_DURATION = rf"P((\d+Y(\d+M(\d+D)?)?|\d+M(\d+D)?|\d+D)({_HOURS})?|{_HOURS}|\d+W)"

_OCTET = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_IPV4 = rf"{_OCTET}(\.{_OCTET}){{3}}"
_HEX = "[0-9a-fA-F]"
_GROUP = f"{_HEX}{{1,4}}"


def _ipv6() -> str:
    """Eight groups, of which the last two may be an IPv4 address, or fewer around a `::`."""
    last_two = f"({_GROUP}:{_GROUP}|{_IPV4})"
    forms = [f"({_GROUP}:){{6}}{last_two}"]
    for after in range(8):
        before = f"(({_GROUP}:){{0,{6 - after}}}{_GROUP})?" if after < 7 else ""
        tail = f"({_GROUP}:){{{after - 2}}}{last_two}" if after >= 2 else _GROUP if after else ""
        forms.append(f"{before}::{tail}")
    return f"({'|'.join(forms)})"


_EDGE, _INNER = r"[a-zA-Z\d]", r"[a-zA-Z\d-]"
_LONG_START = f"({_EDGE}{_INNER}({_EDGE}{_INNER}|-{_EDGE})|[xX][nN]--)"
"""Hyphens in a label's third and fourth places are reserved for Punycode."""
_LABEL = f"({_EDGE}({_INNER}{{0,2}}{_EDGE})?|{_LONG_START}{_INNER}{{0,58}}{_EDGE})"
_HOSTNAME = rf"{_LABEL}(\.{_LABEL})*"
_ATOM = r"[\w!#$%&'*+/=?^`{|}~-]+"
_EMAIL = rf"(?=[^@]{{1,64}}@){_ATOM}(\.{_ATOM})*@({_HOSTNAME}|\[{_IPV4}\])"


def _uri_text(also: str) -> str:
    return rf"([\w.~!$&'()*+,;={also}-]|%{_HEX}{{2}})"


_AUTHORITY = rf"({_uri_text(':')}*@)?(\[{_ipv6()}\]|{_uri_text('')}*)(:\d*)?"
_URI = (
    rf"[a-zA-Z][a-zA-Z\d+.-]*:"
    rf"(//{_AUTHORITY}(/{_uri_text(':@/')}*)?|/?({_uri_text(':@')}{_uri_text(':@/')}*)?)"
    rf"(\?{_uri_text(':@/?')}*)?(#{_uri_text(':@/?')}*)?"
)

FORMAT_PATTERNS = {
    name: f"^{pattern}$"
    for name, pattern in {
        "date": _DATE,
        "time": _TIME,
        "date-time": f"{_DATE}[tT]{_TIME}",
        "duration": _DURATION,
        "email": _EMAIL,
        "hostname": _HOSTNAME,
        "ipv4": _IPV4,
        "ipv6": _ipv6(),
        "uri": _URI,
        "uuid": f"{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
    }.items()
}
