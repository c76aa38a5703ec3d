"""The nodes' status panels and charts. The server keeps the status, so it survives an undo and a page reload."""
