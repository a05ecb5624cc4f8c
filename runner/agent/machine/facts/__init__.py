"""What the doctor asks a node. These functions only look; `runner.doctor.rules` judges."""
