"""The Flask application: access control, quotas and monitoring."""
