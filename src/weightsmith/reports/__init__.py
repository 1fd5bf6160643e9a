"""Results, and the table, CSV file and page that show them."""
