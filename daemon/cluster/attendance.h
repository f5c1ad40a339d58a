/* What an elected coordinator knows of the nodes that it has yet to hear from. */
#pragma once

enum attendance {
    ATTENDANCE_UNKNOWN,   /* more may come; with a fixed coordinator it is always this */
    ATTENDANCE_GATHERING, /* it has just begun, and nodes that etcd lists are on their way */
    ATTENDANCE_COMPLETE,  /* every node that etcd lists has been admitted, and has reported */
};
