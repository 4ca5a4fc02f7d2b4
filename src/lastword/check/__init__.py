"""`lastword check`: probes of how any server ends its replies.

`checker` runs each of the `probes` on a `Subject`, which is one API of the server under test.
A probe sends `ProbeRequest`s and reads `Reply`s, which `apis` translates to and from that API's
JSON and `endpoint` carries over HTTP. It passes by returning, or else raises one of the `verdicts`.
"""
