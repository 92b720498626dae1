"""The listeners that turn the events of a `Trainer` into files, logs and reports."""
