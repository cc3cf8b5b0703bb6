"""What the races of single problems share: the contenders, the real oneDNN, and the limits of the machine."""
