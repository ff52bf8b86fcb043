"""What stands in a window for the messages that have left it.

Text is split into `pieces` and `records`, and each message becomes one of the `quotes`. The
`writer` gathers those, and `selection` chooses among them.
"""
