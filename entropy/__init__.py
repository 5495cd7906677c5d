"""Entropy estimators and tests of randomness.

`entropy.report.score` runs everything and draws a verdict. Its parts are `entropy.ent`,
`entropy.sp800_22`, `entropy.sp800_90b` and `entropy.keyset`; `entropy.decode` reads files.
"""
