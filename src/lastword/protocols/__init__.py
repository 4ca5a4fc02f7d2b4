"""Pure codecs between each wire protocol and the one `Request` and its events."""
