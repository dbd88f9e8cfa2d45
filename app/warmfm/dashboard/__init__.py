"""The admin dashboard at `/`: server-rendered pages without JavaScript."""
