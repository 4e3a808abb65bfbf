"""What runs inside the user's dbt image: Python 3.9+, the standard library and dbt alone."""
