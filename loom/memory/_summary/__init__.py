"""Having a model summarize the older part of a history. Start with `summarizer`."""
