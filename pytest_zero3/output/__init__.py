"""What the commands have in common in their output: the console, escaping and exit statuses."""
