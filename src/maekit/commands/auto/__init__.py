"""`maekit auto`. It only chooses and runs other commands, each in a run folder inside its own."""
