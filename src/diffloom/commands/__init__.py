"""What the commands do, without their parsing and printing. The Python API calls the same functions."""
