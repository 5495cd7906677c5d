"""Handing keys to programs and routers that ask, by ETSI 014 and SKIP."""
