"""Each operation's arguments as a request, and its reply as results. It sends nothing."""
