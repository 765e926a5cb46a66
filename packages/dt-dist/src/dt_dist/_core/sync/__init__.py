"""How the ranks agree, through the group's store. dt-dist and dt-ckpt hold an identical copy of this folder."""
