"""Memory beside other libraries' context management, each run through its own code."""
