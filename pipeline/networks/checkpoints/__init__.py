"""Reading other projects' checkpoints: ADM's and diffusers', locally or on the Hub."""
