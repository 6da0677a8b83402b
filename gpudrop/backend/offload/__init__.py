"""Arrays that live on the host, and come to the card for the ops that use them."""
