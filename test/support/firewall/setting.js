/** VEER_PROXY=nftables puts kube-proxy in veer's place, to show that it meets the same tests. */
export const PROXY = process.env.VEER_PROXY ?? 'veer';
export const UNDER_VEER = PROXY === 'veer';
