"""What both trainers' commands share: settings, the budgeted loop and progress."""
