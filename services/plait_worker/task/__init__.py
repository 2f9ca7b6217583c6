"""What runs inside a task's process."""
