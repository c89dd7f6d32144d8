"""What raysplit knows of TRL's trainers and of chats."""
