"""The signals that the ranking model takes as inputs."""
