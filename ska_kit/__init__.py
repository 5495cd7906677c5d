"""Tables and plots for `bench` and `entropy`.

A tool describes its findings as the sections of `document`. Then `terminal`, `page`, `latex` and
`figures` each render them in one form, and import their libraries only when they are imported.
"""
