"""What users pass: checked, converted and arranged for the solver."""
