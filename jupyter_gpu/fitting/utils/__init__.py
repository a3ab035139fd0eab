"""Small tools with no policy of their own. Other packages import these modules by name."""
