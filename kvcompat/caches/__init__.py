"""Any cache: pairs, ownership, the token log and cropping."""
