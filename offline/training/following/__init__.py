"""`adloom train --follow`: learning from new rows as their labels close."""
