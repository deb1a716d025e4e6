/* The native twin of the image control-cost. It prints the median microseconds of registering 4 KiB
 * and 1 GiB, of making an RC QP, and of moving one from RESET to RTS, on the device that it is given. */

#include <infiniband/verbs.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { MANY = 101, FEW = 3, PORT = 1, IPV4_GID_INDEX = 1 };

#define CHECK(condition) ((condition) ? (void)0 : (perror(#condition), exit(1)))

static double now(void)
{
	struct timespec time;
	clock_gettime(CLOCK_MONOTONIC, &time);
	return time.tv_sec * 1e6 + time.tv_nsec / 1e3;
}

static int compare(const void *left, const void *right)
{
	double difference = *(const double *)left - *(const double *)right;
	return (difference > 0) - (difference < 0);
}

static void print_median(double *times, int count)
{
	qsort(times, count, sizeof *times, compare);
	printf("%f\n", times[count / 2]);
}

static void time_registration(struct ibv_pd *pd, size_t bytes, int count)
{
	double times[MANY];
	void *memory = aligned_alloc(4096, bytes);
	CHECK(memory);
	memset(memory, 1, bytes);
	for (int index = 0; index < count; index++) {
		double began = now();
		struct ibv_mr *mr = ibv_reg_mr(pd, memory, bytes, IBV_ACCESS_LOCAL_WRITE);
		times[index] = now() - began;
		CHECK(mr && !ibv_dereg_mr(mr));
	}
	free(memory);
	print_median(times, count);
}

static void connect_to_itself(struct ibv_qp *qp, union ibv_gid gid)
{
	struct ibv_qp_attr attr = {
		.qp_state = IBV_QPS_INIT,
		.port_num = PORT,
		.path_mtu = IBV_MTU_1024,
		.dest_qp_num = qp->qp_num,
		.ah_attr = { .is_global = 1, .port_num = PORT,
			     .grh = { .dgid = gid, .sgid_index = IPV4_GID_INDEX, .hop_limit = 255 } },
		.max_dest_rd_atomic = 1,
		.max_rd_atomic = 1,
		.min_rnr_timer = 12,
		.timeout = 14,
		.retry_cnt = 7,
		.rnr_retry = 7,
	};
	CHECK(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_PORT | IBV_QP_PKEY_INDEX | IBV_QP_ACCESS_FLAGS));
	attr.qp_state = IBV_QPS_RTR;
	CHECK(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN |
			     IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER));
	attr.qp_state = IBV_QPS_RTS;
	CHECK(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT |
			     IBV_QP_RNR_RETRY | IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC));
}

static void time_queue_pairs(struct ibv_pd *pd)
{
	double making[MANY], connecting[MANY];
	union ibv_gid gid;
	struct ibv_cq *cq = ibv_create_cq(pd->context, 256, NULL, NULL, 0);
	CHECK(cq && !ibv_query_gid(pd->context, PORT, IPV4_GID_INDEX, &gid));
	for (int index = 0; index < MANY; index++) {
		struct ibv_qp_init_attr init = {
			.send_cq = cq,
			.recv_cq = cq,
			.cap = { .max_send_wr = 128, .max_recv_wr = 128, .max_send_sge = 1, .max_recv_sge = 1 },
			.qp_type = IBV_QPT_RC,
		};
		double began = now();
		struct ibv_qp *qp = ibv_create_qp(pd, &init);
		double made = now();
		CHECK(qp);
		connect_to_itself(qp, gid);
		connecting[index] = now() - made;
		making[index] = made - began;
		CHECK(!ibv_destroy_qp(qp));
	}
	print_median(making, MANY);
	print_median(connecting, MANY);
}

int main(int count, char **arguments)
{
	struct ibv_device **device = ibv_get_device_list(NULL);
	CHECK(count == 2 && device);
	while (*device && strcmp(ibv_get_device_name(*device), arguments[1]))
		device++;
	CHECK(*device);
	struct ibv_context *context = ibv_open_device(*device);
	CHECK(context);
	struct ibv_pd *pd = ibv_alloc_pd(context);
	CHECK(pd);
	time_registration(pd, 4096, MANY);
	time_registration(pd, 1 << 30, FEW);
	time_queue_pairs(pd);
}
