"""One module for each file format. Readers return `Episodes`."""
