"""Files -> records -> chats and texts -> examples -> packed batches."""
