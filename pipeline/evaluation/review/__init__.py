"""The review page of an archive: a contact sheet of every file, which opens from disk."""
