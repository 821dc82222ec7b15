"""Settings: their keys, their readers, their ranking and the site's limits."""
