"""How ranks find each other, meet and report trouble. Nothing here knows of models."""
