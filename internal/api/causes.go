package api

// CauseClients is for an MPS client that has taken the slot of a share that has none yet.
const CauseClients Cause = "clients"
