"""Networks and what surrounds them. All are stateless: memory goes in and comes out."""
