//! Asynchronous events.

wire_enum! {
    /// What happened (`ibv_event_type`).
    #[doc(alias = "ibv_event_type")]
    pub struct EventKind(u32) {
        CQ_ERROR = 0, "CQ overrun or error";
        QP_FATAL = 1, "QP fatal error";
        QP_REQUEST_ERROR = 2, "invalid request on a QP";
        QP_ACCESS_ERROR = 3, "access violation on a QP";
        COMMUNICATION_ESTABLISHED = 4, "communication established";
        SQ_DRAINED = 5, "send queue drained";
        PATH_MIGRATED = 6, "path migrated";
        PATH_MIGRATION_ERROR = 7, "path migration failed";
        DEVICE_FATAL = 8, "device fatal error";
        PORT_ACTIVE = 9, "port active";
        PORT_ERROR = 10, "port error";
        LID_CHANGE = 11, "LID changed";
        PKEY_CHANGE = 12, "P_Key table changed";
        SM_CHANGE = 13, "subnet manager changed";
        SRQ_ERROR = 14, "SRQ error";
        SRQ_LIMIT_REACHED = 15, "SRQ limit reached";
        QP_LAST_WQE_REACHED = 16, "last work request reached";
        CLIENT_REREGISTER = 17, "client reregistration requested";
        GID_CHANGE = 18, "GID table changed";
    }
}
