"""A second implementation of a device, from docs/specification, which shares no code with `ska`.

Where it and the product agree, the specification was enough. Its state is in memory and it has no
defence against a crash, so it is a check and not a device to use.
"""
