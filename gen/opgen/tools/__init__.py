"""What the command line does: building, checking, testing and inspecting specs."""
