"""What only Python offers: models, features and encoders as objects."""
