"""The command-line interface. Each command parses its arguments and calls one function of the API."""
