"""Keeping images, documents and recordings from making a request fail.

`limits` keeps files within what providers take, `guesses` finds the one that was refused, and
`withholding` shows a note in its place.
"""
