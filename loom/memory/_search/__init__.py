"""Finding messages that have left the window, and showing them again.

They are found by `words` in an `index`, or by `meaning` in `vectors`. `bring_back` quotes them
before a request, and `recall` answers a model's tool call.
"""
